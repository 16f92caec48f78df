"""What would end the process, and so runs in one of its own."""

from programs import run


def test_convolutions_whose_windows_lie_in_the_padding():
    run("""
        for length, layer in [
            (1, nn.Conv1d(12, 12, 1, stride=3, padding=2, dilation=2)),
            (1, nn.Conv1d(3, 12, 2, stride=2, padding=3, dilation=2)),
            (2, nn.Conv1d(16, 16, 1, stride=3, padding=1, dilation=3)),
        ]:
            tolerance = {"rtol": 1e-4, "atol": 1e-5}
            twins = Twins(layer, lambda model, x: model(x).square().mean(), tolerance=tolerance)
            assert twins.train(10, lambda: [torch.randn(5, layer.in_channels, length)]).scheduled_fraction == 1
    """)


def test_a_kernels_thread_that_finds_no_memory_raises_and_the_kernel_works_afterwards():
    output, _ = run("""
        from opweave.runtime.cpu.build import load_executor

        load_executor()
        torch.set_num_threads(2)
        query = torch.ones(1, 2, 1, 8)
        for keys in (2**44, 2**14):  # Each thread copies its head's keys. The first would fill any address space.
            key = query.expand(1, 2, keys, 8)
            try:
                print(torch.equal(torch.ops.opweave.attention(query, key, key, 0.0, False, None, None)[0], query))
            except (MemoryError, RuntimeError) as error:
                print(error)
    """)
    assert output.split() == ["std::bad_alloc", "True"]
