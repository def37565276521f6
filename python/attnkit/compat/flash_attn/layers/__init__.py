"""The functions of `flash_attn.layers` that attnkit has."""
