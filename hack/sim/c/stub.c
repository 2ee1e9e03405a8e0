/* The body of every driver library but NVML. They exist to be found, mounted and linked. */
int gpu_sim_stub(void) { return 0; }
