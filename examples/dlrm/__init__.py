"""A DLRM on Criteo-format files, with sync or async trainers, that resumes after a kill."""
