# Clean Debian roots, for the scripts beside this. They run at the top of the checkout, as root.
# shellcheck shell=bash

# Makes $root, a fresh copy of a minimal Debian, which is kept in ROOTS.
make_root() {
    local base=${ROOTS:-build/debian}/$1
    if [ ! -d "$base" ]; then
        rm -rf "$base.partial"
        mkdir -p "$base.partial"
        unshare --mount debootstrap --variant=minbase "$1" "$base.partial" ${MIRROR:+"$MIRROR"}
        mv "$base.partial" "$base"
    fi
    root=$(realpath "$base").$$
    cp -a "$base" "$root"
    # So that it reaches the registries as this machine does.
    cp /etc/hosts /etc/resolv.conf "$root/etc/"
    install -m 644 "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" "$root/srv/authorities.crt"
    echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/fast"
}

remove_root() {
    [ -z "${root:-}" ] || rm -rf --one-file-system "$root"
}

# Runs a command in $root. Its mounts and processes end with it.
in_root() {
    unshare --pid --kill-child --mount-proc="$root/proc" chroot "$root" env -i HOME=/root \
        PATH=/usr/local/bin:/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive \
        SSL_CERT_FILE=/srv/authorities.crt PIP_CERT=/srv/authorities.crt \
        ${http_proxy:+"http_proxy=$http_proxy"} ${https_proxy:+"https_proxy=$https_proxy"} "$@"
}
