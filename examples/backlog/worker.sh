# Stands in for the implementer, who writes the page that the title names, and for its reviewer.
page=$(grep -o '[A-Z]*\.md' | head -n 1)
if [ "$WATCHBILL_AGENT" != review ]; then
  others=$(ls ./*.md)
  { echo "# ${page%.md}"; echo; echo "$others" | sed 's/.*/- [&](&)/'; } > "$page"
  echo "Wrote $page."
elif grep -q '^# ' "$page"; then
  watchbill tool verdict '{"action": "accept", "reason": "It has a heading."}'
else
  watchbill tool verdict '{"action": "revise", "reason": "It has no heading."}'
fi
