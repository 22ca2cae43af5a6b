# Each tests/fuzz/NAME_fuzz.c is a libFuzzer target. `make fuzz` runs each for FUZZ_SECONDS, and
# `make fuzz-NAME` runs one. A target starts from seeds/NAME/ and NAME.dict where they exist, and
# keeps its corpus and what it finds in build/fuzz/.
FUZZERS := $(patsubst tests/fuzz/%_fuzz.c,%,$(wildcard tests/fuzz/*_fuzz.c))
FUZZ_SECONDS ?= 600

.PHONY: fuzz
fuzz:
	@$(MAKE) -j1 $(FUZZERS:%=fuzz-%)

$(FUZZERS:%=fuzz-%): fuzz-%:
	@configs/setup fuzz
	@$(MAKE) VARIANT=fuzz CC=clang CXX=clang++ build/fuzz/$*_fuzz
	@mkdir -p build/fuzz/corpus/$*
	build/fuzz/$*_fuzz -max_total_time=$(FUZZ_SECONDS) -timeout=60 -max_len=16384 \
		-print_final_stats=1 -artifact_prefix=build/fuzz/$*- \
		$(addprefix -dict=,$(wildcard tests/fuzz/$*.dict)) build/fuzz/corpus/$* \
		$(wildcard tests/fuzz/seeds/$*)

ifeq ($(VARIANT),fuzz)
variant_fuzz := $(variant_asan) -fsanitize=fuzzer-no-link

$(OUT)/%_fuzz: $(OBJ)/tests/fuzz/%_fuzz.o $(SHARED_OBJECTS)
	$(CXX) $(ALL_LDFLAGS) -fsanitize=fuzzer $^ $(FUZZ_LIBS) -o $@

# What each target links beside protocol/. One that needs a library sets its own FUZZ_LIBS.
$(OUT)/config_fuzz: $(call objects,daemon/config/*.c daemon/config/*.cc)
$(OUT)/catalog_fuzz: $(call objects,$(patsubst %,daemon/model/%.c,catalog row_count age_groups))
$(patsubst %,$(OUT)/%_fuzz,safetensors manifest key_file hub_json tensor_set): $(LIBRARY_OBJECTS)
$(OUT)/link_name_fuzz: $(call objects,client/embctl/links.c client/files/file.c)
$(OUT)/commit_fuzz: $(call objects,storage/commit_manifest.c storage/rocksdb/*.c storage/sst/*.c storage/io/*.c)
$(OUT)/commit_fuzz: FUZZ_LIBS := -luring -lxxhash
$(OUT)/hash_index_fuzz: $(call objects,storage/sst/hash_index.c storage/sst/entry.c)
$(OUT)/hash_index_fuzz: FUZZ_LIBS := -lxxhash
$(OUT)/change_index_fuzz: $(call objects,storage/sst/change_index.c storage/sst/hash_index.c storage/sst/entry.c)
$(OUT)/change_index_fuzz: FUZZ_LIBS := -lxxhash
$(OUT)/history_fuzz: $(call objects,daemon/model/history_record.c)
$(OUT)/clicks_fuzz: $(call objects,client/examples/demo/clicks.c)
$(OUT)/clicks_fuzz: FUZZ_LIBS := -Wl,--wrap=errx,--wrap=fopen
endif
