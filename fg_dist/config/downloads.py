"""Downloading a file from the Hugging Face hub, with an error message that names the cause."""

from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from fg_dist.utils.errors import InputError, format_one_line


class DownloadError(InputError):
    """A failed download. The message is a clause that states the cause, for use in a longer message."""


def download_file(repository: str, file_name: str, revision: str | None = None) -> Path:
    """Return the path of the file in the hub's cache. A cached file needs no network."""
    try:
        return Path(hf_hub_download(repository, file_name, revision=revision))
    except Exception as error:  # The HTTP client, Xet and the file system raise different types.
        raise DownloadError(_format_cause(error, repository, file_name)) from error


def _format_cause(error: Exception, repository: str, file_name: str) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} on the Hugging Face hub is gated (request access, and run `hf auth login`)"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"the Hugging Face hub has no model {repository} (if it is private, run `hf auth login`)"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} on the Hugging Face hub has no such revision"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{repository} on the Hugging Face hub has no {file_name}"
    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = format_one_line(error.__cause__ or error)
        return f"the Hugging Face hub is unreachable, and {file_name} of {repository} is not cached ({cause})"
    return f"downloading {file_name} of {repository} failed ({format_one_line(error)})"
