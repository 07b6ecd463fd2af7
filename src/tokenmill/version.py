"""The package's version. Asking its metadata would take a tenth of a second."""

__version__ = "0.1.0"
