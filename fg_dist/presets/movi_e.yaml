# MOVi-E, which the paper does not use. Its scenes have up to 23 objects, so DINOSAUR gives it 24 slots.
base: movi_c
fusion:
  num_slots: 24
  regions: {min_regions: 23}
