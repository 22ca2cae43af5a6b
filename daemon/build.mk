CORE_OBJECTS += $(filter-out $(OBJ)/daemon/main.o, \
	$(call objects,daemon/*.c daemon/*.cc daemon/*/*.c daemon/*/*.cc))
CORE_LIBS += -luv -lmicrohttpd -lxxhash

$(call objects,daemon/plan/*.c): FILE_FLAGS += -ftree-vectorize

# What --version prints. The file is replaced only when that changes.
$(OBJ)/build_info.h: always
	@mkdir -p $(@D)
	@commit=$$(test -e .git && git describe --always --dirty --exclude '*' 2>/dev/null); \
	rocksdb=$$(echo ROCKSDB_MAJOR ROCKSDB_MINOR ROCKSDB_PATCH | $(CXX) -std=c++20 $(CPPFLAGS) \
		$(ROCKSDB:%=-isystem %/include) -imacros rocksdb/version.h -E -P -x c++ - | tail -n 1); \
	printf '#define BUILD_%s "%s"\n' COMMIT "$${commit:-unknown}" ROCKSDB "$$(echo $$rocksdb | tr ' ' .)" \
		CUDA '$(if $(CUDA_ROOT),$(CUDA_RELEASE)$(if $(EMULATOR_OBJECTS), emulated),none)' >$@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

.PHONY: always
$(OBJ)/daemon/main.o: $(OBJ)/build_info.h
$(OBJ)/daemon/main.o: FILE_FLAGS += -iquote $(OBJ)

# With or without CUDA, it has other members, and those may all be older than it.
$(OUT)/libcore.a: $(CORE_OBJECTS) $(OBJ)/build_info.h
	@rm -f $@
	$(AR) rcsT $@ $(filter %.o,$^)

$(OUT)/embcached: $(OBJ)/daemon/main.o $(OUT)/libcore.a
	$(CXX) $(ALL_LDFLAGS) $^ $(CORE_LIBS) -o $@

all: $(OUT)/embcached

# On Skylake a loop runs up to 15% slower if a jump in it happens to cross a 32-byte boundary.
ALIGN_JUMPS := -Wa,-mbranches-within-32B-boundaries
ifeq ($(shell $(CC) $(ALIGN_JUMPS) -c -x c /dev/null -o /dev/null 2>/dev/null && echo yes),yes)
$(call objects,daemon/cache/*.c daemon/plan/*.c daemon/tiering/*.c kernels/cpu/*.c): FILE_FLAGS += $(ALIGN_JUMPS)
endif
