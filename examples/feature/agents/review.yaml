# The built-in reviewer, on a backend other than the one whose work it judges.
id: review
backend: critic
