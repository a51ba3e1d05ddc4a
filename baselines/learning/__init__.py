"""The parts from which an algorithm is put together: collecting, minibatches, gradient steps and cloning."""
