from cuda_report import Kernel, compute_occupancy, parse_kernels


def test_occupancy_counts_whole_blocks():
    occupancies = [compute_occupancy(registers, "sm_90") for registers in (16, 32, 33, 64, 65, 128, 129)]
    assert occupancies == [1, 1, 0.75, 0.5, 0.375, 0.25, 0.125]
    assert (compute_occupancy(64, "sm_75"), compute_occupancy(128, "sm_120")) == (1, 1 / 3)


def test_parse_kernels_detects_spills_and_narrow_loads():
    wide, narrow = (f"_ZN6kgfast4cuda13gather_kernelI{type_code}NS0_4TileILi4EEEEEv" for type_code in "fi")
    resources = f" Function {wide}:\n  REG:96 STACK:0 SHARED:0\n Function {narrow}:\n  REG:128 STACK:8 SHARED:0\n"
    disassembly = (
        f"\t\tFunction : {wide}\n @P0 LDG.E.128 R4, [R2] ;\n\t\tFunction : {narrow}\n LDG.E R4, [R2] ;\n STG.E.128 ;"
    )
    expected = [Kernel("gather", True, 96, False, True), Kernel("gather", True, 128, True, False)]
    assert parse_kernels(resources, disassembly) == expected
