"""PyTorch's models in pools that are suspended, on a GPU."""

from pathlib import Path

import pytest

RUN = ["-m", "drvgpu", "run"]


@pytest.fixture
def run(need_on_cuda, python):
    need_on_cuda("torch")
    return lambda code, *arguments, **options: python(code, *arguments, before=RUN, **options)


def test_the_example_of_suspending_runs(need_on_cuda, python):
    need_on_cuda("torch")
    example = Path(__file__).parents[2] / "examples/suspend_model.py"
    assert python(example.read_text()).stdout.startswith(str(4096 * 4097 * 4))


def test_two_models_and_their_graphs_take_turns(run):
    run("""
        import drvgpu, torch
        values = torch.ones(8, 4096, device="cuda")

        @torch.no_grad()
        def load(name):
            with drvgpu.torch.use_pool(name) as pool:
                layers = [torch.nn.Linear(4096, 4096, device="cuda") for _ in range(4)]
                model, graph = torch.nn.Sequential(*layers), torch.cuda.CUDAGraph()
                model(values)
                with torch.cuda.graph(graph):
                    result = model(values) + 0 * torch.rand_like(values)
            assert pool.statistics()["live_bytes"] > 256 << 20
            return pool, model, graph, result, model(values).detach().clone()

        loaded = [load("first"), load("second")]
        for pool, *_ in loaded:
            pool.suspend()
        assert torch.cuda.memory_reserved() < 128 << 20
        assert len(torch.cuda.memory_snapshot()) > 8
        for pool, model, graph, result, expected in loaded * 2:
            pool.resume()
            others = [torch.zeros(8 << 20, device="cuda") for _ in range(3)]
            result.zero_()
            graph.replay()
            assert torch.equal(result, expected) and torch.equal(model(values), expected)
            assert not any(other.any() for other in others)
            pool.suspend()
    """)


@pytest.mark.parametrize("mode", ["on_host", "keep", "discard"])
def test_what_libraries_keep_for_the_process_is_never_lost(run, tmp_path, mode):
    (tmp_path / "library.py").write_text(
        "import functools, torch\n"
        "table = functools.cache(lambda: torch.arange(1 << 16, device='cuda'))"
    )
    run(
        """
        import sys, drvgpu, library, torch

        def train():
            lstm = torch.nn.LSTM(256, 256, 2, dropout=0.5).cuda()
            for weight in lstm.parameters():
                torch.nn.init.constant_(weight, 0.01)
            values = torch.ones(64, 64, 256, device="cuda")
            lstm(values)[0].sum().backward()
            image = torch.nn.functional.conv2d(values[None], torch.ones(8, 64, 3, 3).cuda())
            sums = [lstm.weight_ih_l0.grad, torch.fft.rfft(values).abs(), values @ values.mT, image]
            return lstm, torch.stack([each.sum() for each in (*sums, library.table())]).cpu()

        with drvgpu.torch.use_pool() as pool:
            model, expected = train()
            cache = torch.ones(256 << 20, device="cuda")
        pool.suspend(sys.argv[1])
        assert pool.suspended == sys.argv[1] and pool.statistics()["reserved_bytes"] == 0
        kept = sys.argv[1] != "discard"
        assert (pool.statistics()["host_bytes"] > 1 << 30) == kept
        torch.testing.assert_close(train()[1], expected, rtol=0.2, atol=0)
        pool.resume()
        torch.testing.assert_close(train()[1], expected, rtol=0.2, atol=0)
        for own in (cache, model.weight_ih_l0, model.weight_ih_l0.grad):
            assert own.any() == kept
        """,
        mode,
    )


def test_compiled_models_share_pytorchs_graph_pool_and_only_one_leaves(run):
    run(
        """
        import drvgpu, torch
        values = torch.ones(512, 1024, device="cuda")

        @torch.no_grad()
        def check(model):
            compiled = torch.compile(model, mode="reduce-overhead")
            for _ in range(4):
                torch.testing.assert_close(compiled(values).clone(), model(values))

        def make(width):
            layers = torch.nn.Linear(1024, width), torch.nn.ReLU(), torch.nn.Linear(width, 8)
            return torch.nn.Sequential(*layers).cuda()

        with drvgpu.torch.use_pool() as pool:
            check(first := make(4096))
        pool.suspend("discard")
        check(make(2048))
        """,
        quiet=False,
    )


def test_a_suspended_model_can_be_printed_and_saved_and_is_not_counted(run):
    run("""
        import io, drvgpu, torch
        with drvgpu.torch.use_pool() as pool:
            model = torch.nn.Linear(4096, 4096, device="cuda")
            shown, weight = repr(model.weight), model.weight.cpu()
            before = torch.cuda.memory_allocated()
            for mode in (None, "keep"):
                pool.suspend(mode)
                assert repr(model.weight) == shown and model.weight.abs().max() > 0
                torch.save(model.state_dict(), file := io.BytesIO())
                file.seek(0)
                assert torch.equal(torch.load(file, "cpu")["weight"], weight)
                assert torch.cuda.memory_allocated() == 0
                pool.resume()
                assert torch.cuda.memory_allocated() == before
    """)


def test_a_model_leaves_whole_as_people_load_and_train_it(need_on_cuda, run, tmp_path):
    need_on_cuda("accelerate", "transformers")
    run(
        """
        import concurrent.futures, sys, threading, drvgpu, torch, transformers
        config = transformers.GPT2Config(n_layer=2)
        transformers.GPT2LMHeadModel(config).save_pretrained(sys.argv[1])
        make = lambda: torch.ones(1 << 20, device="cuda")
        tokens, kept, go = torch.arange(64, device="cuda")[None], [], threading.Event()
        shared = concurrent.futures.ThreadPoolExecutor(1)

        def unrelated():
            go.wait()
            kept.extend([make(), shared.submit(make).result(), make().requires_grad_()])
            kept[-1].square().sum().backward()

        (stranger := threading.Thread(target=unrelated)).start()
        with drvgpu.torch.use_pool() as pool:
            model = transformers.GPT2LMHeadModel.from_pretrained(sys.argv[1], device_map="cuda")
            optimizer = torch.optim.AdamW(model.parameters())
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            own = [shared.submit(make).result()]
            (helper := threading.Thread(target=lambda: own.append(make()))).start()
            go.set(), helper.join(), stranger.join()
        kept.append(shared.submit(make).result())

        weights = sum(weight.nbytes for weight in model.parameters())
        assert 0 <= pool.statistics()["live_bytes"] - 4 * weights - 2 * own[0].nbytes < 1 << 20
        pool.suspend("discard")
        assert torch.cuda.memory_allocated() < 5 * own[0].nbytes + (1 << 20)
        assert pool.statistics()["host_bytes"] == 0
        assert all(tensor.all() for tensor in (*kept, kept[2].grad))
        """,
        tmp_path,
        quiet=False,
    )


def test_a_pool_stays_while_another_process_has_one_of_its_tensors(run):
    run('''
        import pickle, subprocess, sys, drvgpu, pytest, torch
        from torch.multiprocessing.reductions import reduce_tensor
        with drvgpu.torch.use_pool() as pool:
            weights = torch.ones(1 << 20, device="cuda")
        reader = """if True:
            import pickle, sys
            rebuild, arguments = pickle.load(sys.stdin.buffer)
            tensor = rebuild(*arguments)
            print(tensor.max().item(), flush=True)
            sys.stdin.readline()
            del tensor
            print(flush=True)
            sys.stdin.readline()"""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen([sys.executable, "-c", reader], **pipes) as child:
            child.stdin.write(pickle.dumps(reduce_tensor(weights)))
            assert child.stdout.readline() == b"1.0\\n"
            with pytest.raises(ValueError, match="another process"):
                pool.suspend()
            child.stdin.write(b"\\n")
            child.stdout.readline()
            pool.suspend()
        assert weights.min() == 1
        del weights
        torch.cuda.ipc_collect()
    ''')
