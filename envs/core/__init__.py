"""What both engines share: the batched env's interface, its modes, states and seeds."""
