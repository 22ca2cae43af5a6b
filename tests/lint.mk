# `make lint`. clang-tidy stands in for the compiler in a variant of its own, so it sees each file
# with the flags that the build gives it, and looks again only at what has changed.
FOLDERS := protocol kernels storage daemon client tests
sources = $(sort $(shell find $(FOLDERS) $(foreach suffix,$(1),-name '*.$(suffix)' -o) -false))

.PHONY: lint lint-format lint-python lint-shell lint-structure lint-tidy
lint:
	@$(SETUP) lint
	@$(MAKE) --keep-going --output-sync VARIANT=lint \
		lint-format lint-python lint-shell lint-structure lint-tidy

lint-structure:
	@python3 tests/structure.py

ifeq ($(VARIANT),lint)
variant_lint := -DEMBC_FAULTS

lint-format:
	@clang-format --dry-run --Werror $(call sources,c h cc cu cuh)

lint-python:
	.venv/bin/ruff check --quiet
	.venv/bin/ruff format --check --quiet
	.venv/bin/mypy --strict

lint-shell:
	@grep -rlIE '^#!.*\b(ba)?sh$$' .ci configs $(FOLDERS) | \
		xargs shellcheck --external-sources configs/completion/* tests/debian/root.sh

# The analyzer's usual budget for each function would take a third of the time that CI has.
ANALYZER_FLAGS := -Xclang -analyzer-config -Xclang max-nodes=40000

define tidy
	@mkdir -p $(@D)
	@report=$$(clang-tidy --quiet $< -- $(2) $(ANALYZER_FLAGS) -Wno-unknown-warning-option 2>&1) || \
		{ echo "$$report"; exit 1; }
	@$(1) $(2) -MM -MP -MT $@ -MF $(@:.o=.d) $< && touch $@
endef

TIDY_C := $(call objects,$(call sources,c))
TIDY_CXX := $(call objects,$(call sources,cc))

$(TIDY_C): $(OBJ)/%.o: %.c .clang-tidy
	$(call tidy,$(CC),$(ALL_CFLAGS))

$(TIDY_CXX): $(OBJ)/%.o: %.cc .clang-tidy
	$(call tidy,$(CXX),$(ALL_CXXFLAGS))

lint-tidy: $(TIDY_C) $(TIDY_CXX)
endif
