#!/bin/sh
# Copies an example into a new directory, and makes that a git repository of its own.
set -eu
[ $# = 2 ] || { echo "usage: sh start.sh EXAMPLE NEW_DIRECTORY" >&2; exit 2; }
example=$(cd "$(dirname "$0")/$1" && pwd)

mkdir "$2"
cp -R "$example/." "$2"
cd "$2"
if [ -e seed.sh ]; then
  sh seed.sh
  rm seed.sh
fi
echo __pycache__/ >> .gitignore

git init --quiet --initial-branch=main
git config user.name > /dev/null || git config user.name Example
git config user.email > /dev/null || git config user.email example@example.com
git add .
git commit --quiet -m "Start the $1 example"
