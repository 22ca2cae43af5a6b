# `make install`, `uninstall`, `deb` and `wheel`. What is installed decides what is built, so they
# leave the building to a second make.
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

.PHONY: install install-files uninstall deb wheel
install:
	@configs/setup build
	@$(MAKE) install-files
	@test ! -d .conda || echo "The programs use the libraries in $(CURDIR)/.conda. For a service, use the wheel."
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
	install -D -m 644 -t "$(STAGED)/share/embcache" configs/alerts.yml configs/dashboard.json \
		configs/embcached.toml configs/Containerfile configs/kubernetes.yml
	install -D -m 644 -t "$(STAGED)/share/bash-completion/completions" configs/completion/*
	install -D -m 644 -t "$(STAGED)/share/doc/embcache" $(wildcard README.md docs/*.*)
	install -D -m 644 -t "$(STAGED)/share/doc/embcache/examples/demo" client/examples/demo/*.[ch]
	@$(call place,configs/embcache.pc.in,$(DESTDIR)$(LIBDIR)/pkgconfig/embcache.pc)
	@for unit in configs/*.service; do $(call place,$$unit,$(DESTDIR)$(UNITDIR)/$${unit##*/}) || exit; done
	@for page in configs/man/*; do \
		$(call place,$$page,$(STAGED)/share/man/man$${page##*.}/$${page##*/}) || exit; \
	done
	test -e "$(STAGED_CONFIG)" || install -D -m 644 configs/embcached.toml "$(STAGED_CONFIG)"

# The config, the stores and their user stay.
uninstall:
ifeq ($(DESTDIR)$(if $(SYSTEM_WIDE),,private),)
	@[ ! -d /run/systemd/system ] || [ ! -e "$(UNITDIR)/embcached.service" ] || \
		systemctl stop 'embcache-*@*.service' embcached.service 'embcached@*.service'
	rm -f /etc/systemd/system/*.wants/embcached.service /etc/systemd/system/*.wants/embcached@*.service \
		/etc/systemd/system/*.wants/embcache-*@*.service
endif
	rm -f "$(STAGED)"/bin/embcached "$(STAGED)"/bin/embctl "$(STAGED)/include/embcache.h"
	rm -f "$(DESTDIR)$(LIBDIR)"/libembcache.* "$(DESTDIR)$(LIBDIR)/pkgconfig/embcache.pc"
	rm -f $(patsubst configs/%,"$(DESTDIR)$(UNITDIR)/%",$(wildcard configs/*.service))
	rm -f $(patsubst configs/man/%,"$(STAGED)"/share/man/man?/%,$(wildcard configs/man/*))
	rm -f $(patsubst configs/completion/%,"$(STAGED)/share/bash-completion/completions/%",$(wildcard configs/completion/*))
	rm -rf "$(STAGED)/share/embcache" "$(STAGED)/share/doc/embcache"
ifeq ($(DESTDIR)$(if $(SYSTEM_WIDE),,private),)
	@PATH="$$PATH:/usr/sbin:/sbin" ldconfig && { [ ! -d /run/systemd/system ] || systemctl daemon-reload; }
endif

# client/python/build_hook.py does the work, with a compiler and libraries from conda-forge.
wheel:
	@test -n "$(CUDA_ROOT)" -o "$(origin NVCC)" = "command line" || \
		{ echo "make wheel needs nvcc 12.5 or later on PATH. For the CPU alone, add NVCC=none."; exit 1; }
	@configs/setup python
	@rm -f dist/embcache-*.whl
	EMBCACHE_PORTABLE=1 .venv/bin/python -m pip wheel --disable-pip-version-check --no-deps -w dist .

deb:
	@test -z "$(EMBCACHE_CONDA)" || { echo "make deb needs Debian's libraries: remove $(EMBCACHE_CONDA) first."; exit 1; }
	@configs/setup deb
	@$(MAKE) all
	+@configs/deb/build $(RELEASE) $(OUT)
