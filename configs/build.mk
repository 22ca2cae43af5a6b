# `make install` and `make deb`. What is installed decides what is built, so both leave the building
# to a second make.
PREFIX ?= /usr/local
SYSTEM_WIDE := $(filter /usr /usr/local,$(PREFIX))
LIBDIR ?= $(PREFIX)/lib
SYSCONFDIR ?= $(if $(SYSTEM_WIDE),,$(PREFIX))/etc
UNITDIR ?= $(PREFIX)/lib/systemd/system
RELEASE := $(shell sed -n 's/.*EMBC_RELEASE "\(.*\)"/\1/p' protocol/base/version.h)

STAGED := $(DESTDIR)$(PREFIX)
STAGED_CONFIG := $(DESTDIR)$(SYSCONFDIR)/embcached/embcached.toml

# $(call place,SOURCE,TARGET) installs a text file, with this installation's paths in it.
place = sed -e 's|/usr/bin/emb|$(PREFIX)/bin/emb|; s|/usr/share/doc/|$(PREFIX)/share/doc/|' \
	-e 's|/etc/embcached|$(SYSCONFDIR)/embcached|; s|@PREFIX@|$(PREFIX)|; s|@LIBDIR@|$(LIBDIR)|' \
	-e 's|@RELEASE@|$(RELEASE)|' $(1) | install -D -m 644 /dev/stdin "$(2)"

.PHONY: install install-files deb
install:
	@configs/setup build
	@$(MAKE) install-files
ifeq ($(DESTDIR)$(if $(SYSTEM_WIDE),,private),)
	@if [ "$$(id -u)" = 0 ]; then \
		export PATH="$$PATH:/usr/sbin:/sbin"; configs/add-user && ldconfig && \
		{ [ ! -d /run/systemd/system ] || systemctl daemon-reload; } && \
		echo "Installed. Start the daemon with: systemctl enable --now embcached"; \
	fi
endif

install-files: all
	install -D -t "$(STAGED)/bin" $(OUT)/embcached $(OUT)/embctl
	install -D -m 644 -t "$(STAGED)/include" $(OUT)/include/embcache.h
	install -D -m 644 -t "$(DESTDIR)$(LIBDIR)" $(OUT)/libembcache.a
	install -m 644 $(OUT)/$(SONAME) "$(DESTDIR)$(LIBDIR)/libembcache.so.$(RELEASE)"
	ln -sf libembcache.so.$(RELEASE) "$(DESTDIR)$(LIBDIR)/$(SONAME)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libembcache.so"
	install -D -m 644 -t "$(STAGED)/share/embcache" configs/alerts.yml configs/embcached.toml
	install -D -m 644 -t "$(STAGED)/share/doc/embcache" $(wildcard README.md docs/*.*)
	install -D -m 644 -t "$(STAGED)/share/doc/embcache/examples/demo" client/examples/demo/*.[ch]
	@$(call place,configs/embcache.pc.in,$(DESTDIR)$(LIBDIR)/pkgconfig/embcache.pc)
	@for unit in configs/*.service; do $(call place,$$unit,$(DESTDIR)$(UNITDIR)/$${unit##*/}) || exit; done
	@for page in configs/man/*; do \
		$(call place,$$page,$(STAGED)/share/man/man$${page##*.}/$${page##*/}) || exit; \
	done
	test -e "$(STAGED_CONFIG)" || install -D -m 644 configs/embcached.toml "$(STAGED_CONFIG)"

deb:
	@configs/setup deb
	@$(MAKE) all
	+@configs/deb/build $(RELEASE) $(OUT)
