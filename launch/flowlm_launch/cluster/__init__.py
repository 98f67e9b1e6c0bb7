"""Running a recipe as a chain of Slurm jobs."""
