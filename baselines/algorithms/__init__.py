"""The learning algorithms, one in each folder."""
