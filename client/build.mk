LIBRARY_OBJECTS := $(call objects,client/lib/*.c client/files/*.c) $(SHARED_OBJECTS)
SONAME := libembcache.so.0

# These convert every value that is exported or imported. Their loops have to be vectorised.
$(call objects,$(patsubst %,client/files/%.c,packing safetensors scales)): FILE_FLAGS += -O3

$(OUT)/$(SONAME): $(LIBRARY_OBJECTS)
	$(CC) $(ALL_LDFLAGS) -shared -Wl,-soname,$(SONAME) $^ $(SYSTEM_LIBS) -o $@

$(OUT)/libembcache.so: $(OUT)/$(SONAME)
	ln -sf $(SONAME) $@

# One object, whose inner names are made local so that they cannot clash with a program's.
$(OUT)/libembcache.a: $(LIBRARY_OBJECTS)
	$(CC) -r -nostdlib $^ -o $(OBJ)/embcache.o
	$(OBJCOPY) --localize-hidden $(OBJ)/embcache.o
	@rm -f $@
	$(AR) rcs $@ $(OBJ)/embcache.o

$(OUT)/include/embcache.h: client/embcache.h protocol/base/types.h
	@mkdir -p $(@D)
	sed -e '\|^#include "../protocol/base/types.h"|{r protocol/base/types.h' -e 'd}' $< >$@

$(OUT)/embctl: $(call objects,client/embctl/*.c) $(LIBRARY_OBJECTS)
	$(CC) $(ALL_LDFLAGS) $^ -ljansson $(SYSTEM_LIBS) -o $@

$(OUT)/tests/client_test: $(filter-out $(SHARED_OBJECTS),$(LIBRARY_OBJECTS)) | $(OUT)/embcached

all: $(OUT)/embctl $(OUT)/libembcache.so $(OUT)/libembcache.a $(OUT)/include/embcache.h
