/* What the peers of tests/bench share: timing laps, and printing a result as a JSON array of ways. */
#ifndef LAPS_H
#define LAPS_H

#include <err.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>

static bool result_begun;

/* Keeps the reader from being woken between laps. */
static inline void buffer_output(void)
{
	static char output[1 << 16];

	setvbuf(stdout, output, _IOFBF, sizeof(output));
}

static inline long nanoseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

/*
 * Runs one lap to warm up and then so many more. It adds a way to the result, with
 * the time of each of those laps, what reading the clock took, and the sum of all that lap returned.
 */
static inline void print_laps(const char *way, uint64_t (*lap)(void), unsigned laps)
{
	uint64_t tally = lap();

	printf("%s{\"Way\": \"%s\", \"Laps\": [", result_begun ? ", " : "[", way);
	result_begun = true;
	for (unsigned i = 0; i < laps; i++) {
		long before = nanoseconds(), start = nanoseconds();

		tally += lap();
		long elapsed = nanoseconds() - start;

		printf("%s{\"Elapsed\": %ld, \"Empty\": %ld}", i ? ", " : "", elapsed, start - before);
	}
	printf("], \"Tally\": %lu}", tally);
}

static inline void end_result(void)
{
	result_begun = false;
	if (puts("]") < 0 || fflush(stdout))
		err(1, "print a result");
}

#endif
