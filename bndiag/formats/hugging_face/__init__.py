"""A `save_pretrained` folder or a Hub name as a model. transformers or timm loads it."""
