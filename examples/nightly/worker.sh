# Stands in for an agent: moves each note into the changelog.
set -e
for note in news/*; do
  sed 's/^/- /' "$note" >> CHANGELOG.md
  rm "$note"
  echo "Moved $note."
done
