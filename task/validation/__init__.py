"""What a model's outputs on one site's rows say of it, with intervals."""
