"""FITS files and truth tables to tensors."""
