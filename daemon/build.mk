CORE_OBJECTS += $(filter-out $(OBJ)/daemon/main.o, \
	$(call objects,daemon/*.c daemon/*.cc daemon/*/*.c daemon/*/*/*.c daemon/*/*.cc))
CORE_LIBS += -luv -lsystemd -lmicrohttpd -lxxhash

$(OBJ)/daemon/engine/planner.o $(OBJ)/daemon/engine/dedup.o: FILE_FLAGS += -ftree-vectorize

$(OUT)/libcore.a: $(CORE_OBJECTS)
	@rm -f $@
	$(AR) rcsT $@ $^

$(OUT)/embcached: $(OBJ)/daemon/main.o $(OUT)/libcore.a
	$(CXX) $(ALL_LDFLAGS) $^ $(CORE_LIBS) -o $@

all: $(OUT)/embcached
