# Stands in for an agent: the release notes are the commits' subjects.
git log --format='- %s'
