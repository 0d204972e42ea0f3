"""A module for each system that runs the workloads. Each has `start(workload) -> Contender`."""
