"""What a job is, and how each run of one is claimed, put in order, carried out and recorded."""
