#pragma once

// As much of a CUDA-aware MPI with one rank as DrvGPU/interop/mpi.hpp names.

#define MPIX_CUDA_AWARE_SUPPORT 1

using MPI_Comm = int;
using MPI_Info = int;

inline constexpr int MPI_SUCCESS = 0;
inline constexpr int MPI_COMM_TYPE_SHARED = 0;
inline constexpr MPI_Comm MPI_COMM_NULL = 0;
inline constexpr MPI_Comm MPI_COMM_WORLD = 1;
inline constexpr MPI_Info MPI_INFO_NULL = 0;

inline int MPIX_Query_cuda_support() {
    return 1;
}

inline int MPI_Comm_split_type(MPI_Comm whole, int /*type*/, int /*key*/, MPI_Info /*info*/,
                               MPI_Comm* part) {
    *part = whole;
    return MPI_SUCCESS;
}

inline int MPI_Comm_rank(MPI_Comm /*communicator*/, int* rank) {
    *rank = 0;
    return MPI_SUCCESS;
}

inline int MPI_Comm_free(MPI_Comm* communicator) {
    *communicator = MPI_COMM_NULL;
    return MPI_SUCCESS;
}
