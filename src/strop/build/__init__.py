"""From a partitioned graph and its schedules to programs that run."""
