#!/bin/sh
# Installs the Debian packages that are named and missing, or says how to where that is not permitted.
set -eu

if ! command -v dpkg-query >/dev/null; then
    [ "$(uname)" != Linux ] || echo "If a later step fails, install what your system has for Debian's $*."
    exit 0
fi

missing=""
for package in "$@"; do
    # Ubuntu 24.04 and Debian 13 add t64 to some names.
    dpkg-query -W -f '${Status}\n' "$package" "${package}t64" 2>/dev/null | grep -q "ok installed" ||
        missing="$missing $package"
done
[ -n "$missing" ] || exit 0

install="apt-get update && apt-get install -y --no-install-recommends$missing"
if [ "$(id -u)" = 0 ]; then
    DEBIAN_FRONTEND=noninteractive sh -c "$install"
elif sudo -n true 2>/dev/null; then
    sudo -n sh -c "export DEBIAN_FRONTEND=noninteractive; $install"
else
    # A GPU's own driver may do without them, so the command that needs OpenGL has the last word.
    echo "Some system packages are missing. To install them, run: sudo sh -c '$install'" >&2
fi
