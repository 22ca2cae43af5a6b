# Each tests/c/NAME_test.c is a cmocka suite. The other files there are helpers that any may use.
SUITES := $(patsubst tests/c/%.c,$(OUT)/tests/%,$(wildcard tests/c/*_test.c))

$(OUT)/libtesting.a: $(filter-out %_test.o,$(call objects,tests/c/*.c))
	@mkdir -p $(@D) && rm -f $@
	$(AR) rcsT $@ $^

$(OUT)/tests/%: $(OBJ)/tests/c/%.o $(OUT)/libtesting.a $(OUT)/libcore.a
	@mkdir -p $(@D)
	$(CXX) $(ALL_LDFLAGS) $(filter %.o,$^) $(filter %.a,$^) $(CORE_LIBS) -lcmocka -o $@

.PHONY: suites
suites: $(SUITES)
