from fg_dist.cli import main

main()
