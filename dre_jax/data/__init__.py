"""The way in, which `loading` follows: locating, listing, decoding, corrections, splitting."""
