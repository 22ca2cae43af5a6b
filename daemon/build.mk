CORE_OBJECTS += $(filter-out $(OBJ)/daemon/main.o, \
	$(call objects,daemon/*.c daemon/*.cc daemon/*/*.c daemon/*/*.cc))
CORE_LIBS += -luv -lmicrohttpd -lxxhash

$(OBJ)/daemon/plan/planner.o $(OBJ)/daemon/plan/dedup.o: FILE_FLAGS += -ftree-vectorize

$(OUT)/libcore.a: $(CORE_OBJECTS)
	@rm -f $@
	$(AR) rcsT $@ $^

$(OUT)/embcached: $(OBJ)/daemon/main.o $(OUT)/libcore.a
	$(CXX) $(ALL_LDFLAGS) $^ $(CORE_LIBS) -o $@

all: $(OUT)/embcached

# On Skylake a loop runs up to 15% slower if a jump in it happens to cross a 32-byte boundary.
ALIGN_JUMPS := -Wa,-mbranches-within-32B-boundaries
ifeq ($(shell $(CC) $(ALIGN_JUMPS) -c -x c /dev/null -o /dev/null 2>/dev/null && echo yes),yes)
$(call objects,daemon/cache/*.c daemon/plan/*.c daemon/tiering/*.c kernels/cpu/*.c): FILE_FLAGS += $(ALIGN_JUMPS)
endif
