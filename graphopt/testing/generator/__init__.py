"""The parts that `graphopt.testing.strategies` builds its models from."""
