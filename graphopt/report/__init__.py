"""What a run did, as data and in each format."""
