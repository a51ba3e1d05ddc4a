"""Batched physics: one MuJoCo model (`model`), one interface (`base`), and the backends that step it."""
