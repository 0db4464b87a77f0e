# Stands in for an upload that must not be repeated: it takes effect, and then waits for an answer.
set -e
mkdir -p registry
cp "$1" registry/
echo "$1" >> registry/uploads
until [ -e registry/answer ]; do sleep 0.1; done
echo "Published $1."
