// One instruction set's table. This file is compiled once per set, with its flags and SPEC_EXEC_ISA naming the table.
//
// Everything included here has internal linkage and uses no standard-library templates: the linker
// must never pick an AVX-512 copy of a function for a processor without it.
#include "isa.h"

#include "attention.h"
#include "combine.h"
#include "delta_net.h"
#include "embed.h"
#include "entries.h"
#include "linear.h"
#include "rope.h"
#include "rounding.h"
#include "scan.h"

namespace spec_exec {

const Isa SPEC_EXEC_ISA = {
    staged_bytes,
    stage_row,
    multiply_panel,
    embed_row,
    search_scales,
    rms_norm,
    dot,
    write_entry,
    pool_group,
    score_entries,
    attend_entries,
    combine,
    convolve,
    run_delta_rule,
    rotate,
    rope_and_cache,
    cache_latent,
    attend,
    maximum,
    sum_exp,
    find_at_least,
    read_memory,
};

}  // namespace spec_exec
