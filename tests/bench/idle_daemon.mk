$(OUT)/bench/idle_daemon: $(OBJ)/tests/bench/idle_daemon.o $(OBJ)/daemon/main.o $(OUT)/libcore.a
	@mkdir -p $(@D)
	$(CXX) $(ALL_LDFLAGS) -Wl,--wrap=pool_run $(BENCH_LINK)
