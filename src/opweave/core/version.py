"""The release's number, which the package's metadata reads too."""

VERSION = "0.1.0"
