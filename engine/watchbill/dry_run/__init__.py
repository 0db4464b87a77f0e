"""Running a plan with scripted turns on a virtual clock."""
