#!/bin/sh
# Installs the servers that the tests need, when run as root on Debian. Anywhere else it does
# nothing: the tests skip what is missing and say how to get it.
set -eu

[ "$(id -u)" = 0 ] && grep -qsx 'ID=debian' /etc/os-release || exit 0

missing=
need() {
    command -v "$2" >/dev/null || missing="$missing $1"
}
need redis-server redis-server
need rabbitmq-server /usr/lib/rabbitmq/bin/rabbitmq-server
need mariadb-server /usr/sbin/mariadbd
need pgbouncer /usr/sbin/pgbouncer
need chromium chromium
need chromium-driver chromedriver
ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || missing="$missing postgresql"
ls /usr/lib/*/faketime/libfaketimeMT.so.1 >/dev/null 2>&1 || missing="$missing libfaketime"
[ -n "$missing" ] || exit 0

# The tests start their own servers, so apt must not start any on the default ports. Debian's
# packages ask this script first, and 101 means no. The machine's own policy is put back after.
policy=/usr/sbin/policy-rc.d
saved=$policy.before-failwell
restore_policy() {
    rm -f "$policy"
    if [ -e "$saved" ]; then mv "$saved" "$policy"; fi
}
if ! grep -qsx 'exit 101' "$policy"; then
    if [ -e "$policy" ]; then mv "$policy" "$saved"; fi
    trap restore_policy EXIT
    trap 'exit 1' HUP INT TERM
    printf '#!/bin/sh\nexit 101\n' >"$policy"
    chmod +x "$policy"
fi

echo "Installing$missing"
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
# shellcheck disable=SC2086 # one word per package
apt-get install -qq --yes --no-install-recommends $missing
