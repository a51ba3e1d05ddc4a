"""Playing episodes, and scoring them."""
