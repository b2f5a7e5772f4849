"""Other runtimes, each in a process of its own, which judge the whole model where it will run."""
