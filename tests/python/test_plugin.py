"""Unmodified JAX on the PJRT plugin. One device is enough."""
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import ml_dtypes
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding
from support import Case, numbers

DEVICES = jax.devices("bufferry")
FIRST, LAST = DEVICES[0], DEVICES[-1]
KINDS = ["device", "pinned_host", "unpinned_host"]

ONE_OF_MANY = """
import os, jax, numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

address, index = os.environ["ADDRESS"], int(os.environ["INDEX"])
jax.distributed.initialize(address, int(os.environ["COUNT"]), index, coordinator_bind_address=address,
                           cluster_detection_method="deactivate", initialization_timeout=60, partition_index=7 + index)
print(jax.process_index(), jax.process_count(), [device.id for device in jax.local_devices()])
print([(device.id, device.process_index, device.partition_index) for device in jax.devices()])
sharding = NamedSharding(Mesh(numpy.array(jax.devices()), ["x"]), PartitionSpec("x"))
values = numpy.arange(jax.device_count())
array = jax.make_array_from_callback(values.shape, sharding, lambda part: values[part])
print([numpy.asarray(shard.data).item() for shard in array.addressable_shards])
jax.distributed.shutdown()
"""


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment,
                          capture_output=True, text=True, timeout=120, check=False)


class Plugin(Case):
    def test_devices_say_what_they_are(self):
        self.assertIn(FIRST.backend, os.environ.get("BUFFERRY_BACKEND") or ["host", "cuda"])
        self.assertEqual((FIRST.platform, str(FIRST)), ("bufferry", "bufferry:0"))
        self.assertEqual([memory.kind for memory in FIRST.addressable_memories()], KINDS)

    def test_types_and_shapes_come_back(self):
        for dtype in [bool, np.int8, np.uint32, np.float16, np.complex64, ml_dtypes.bfloat16,
                      ml_dtypes.float8_e4m3fn, ml_dtypes.int4, ml_dtypes.float4_e2m1fn]:
            for shape in [(), (0, 3), (5, 7), (700, 1001)]:
                with self.subTest(dtype=dtype, shape=shape):
                    array = numbers(shape, dtype)
                    self.assertSame(jax.device_put(jax.device_put(array, FIRST), LAST), array)

    def test_any_strides_will_do(self):
        array = numbers((300, 40, 50))
        for view in [array.T, array[::-1, ::3, 1:], np.broadcast_to(array[0, :, :1], (9, 40, 6))]:
            self.assertSame(jax.device_put(view, FIRST), view)

    def test_sub_byte_arrays_are_packed(self):
        self.assertEqual(jax.device_put(numbers(1000, ml_dtypes.int4), FIRST).on_device_size_in_bytes(), 500)

    def test_a_small_source_may_change_at_once_and_a_large_one_when_ready(self):
        small, large = numbers(1 << 16), numbers(1 << 22)
        first = jax.device_put(small, FIRST)
        small[:] = -1
        second = jax.device_put(large, FIRST).block_until_ready()
        large[:] = -1
        self.assertSame(first, numbers(1 << 16))
        self.assertSame(second, numbers(1 << 22))

    def test_a_tree_moves_through_every_kind_of_memory(self):
        tree = want = {"w": numbers((64, 2000)), "rest": [numbers(3, np.int8), np.float32(2)]}
        for kind in KINDS + KINDS[::-1]:
            tree = jax.device_put(tree, SingleDeviceSharding(LAST, memory_kind=kind))
            self.assertEqual(tree["w"].sharding.memory_kind, kind)
        jax.tree.map(self.assertSame, jax.device_get(tree), want)

    def test_shards_go_to_their_devices(self):
        array = numbers((4 * len(DEVICES), 3))
        sharded = jax.device_put(array, NamedSharding(Mesh(np.array(DEVICES), ["x"]), PartitionSpec("x")))
        self.assertEqual([shard.device for shard in sharded.addressable_shards], DEVICES)
        self.assertSame(sharded, array)

    def test_numpy_reads_host_memory_where_it_lies_even_after_a_deletion(self):
        pinned = SingleDeviceSharding(FIRST, memory_kind="pinned_host")
        held = jax.device_put(numbers(1000), pinned)
        view = np.asarray(held)
        self.assertEqual((view.ctypes.data, view.flags.writeable), (held.unsafe_buffer_pointer(), False))
        held.delete()
        jax.device_put(np.zeros(1000, np.float32), pinned).block_until_ready()
        self.assertSame(view, numbers(1000))

    def test_statistics_follow_an_array(self):
        array = jax.device_put(numbers(1 << 24, np.uint8), FIRST).block_until_ready()
        in_use = FIRST.memory_stats()["bytes_in_use"]
        self.assertGreaterEqual(in_use, 1 << 24)
        array.delete()
        self.assertEventually(lambda: FIRST.memory_stats()["bytes_in_use"] <= in_use - (1 << 24))

    def test_running_out_of_memory_is_an_exception(self):
        with self.assertRaisesRegex(Exception, "RESOURCE_EXHAUSTED.*asked for"):
            jax.device_put(np.broadcast_to(np.uint8(0), 1 << 45), FIRST)

    def test_computing_needs_another_backend(self):
        array = jax.device_put(numbers(4), FIRST)
        with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "UNIMPLEMENTED.*has no compiler"):
            array + 1
        self.assertSame(jax.device_put(array, jax.devices("cpu")[0]) + 1, numbers(4) + 1)

    def test_client_options_win_over_the_environment(self):
        done = run_python(
            "import os, jax, jax._src.xla_bridge as bridge\n"
            "options = {'backend': 'host', 'device_count': 3, 'memory_limit': 1 << 20}\n"
            "bridge.register_plugin('bufferry', library_path=os.environ['BUFFERRY_LIBRARY'], options=options)\n"
            "print([device.memory_stats()['bytes_limit'] for device in jax.devices('bufferry')])",
            PJRT_NAMES_AND_LIBRARY_PATHS="")
        self.assertEqual(done.stdout.strip(), str([1 << 20] * 3), done.stderr)

    def test_a_framework_may_name_itself(self):
        done = run_python("import jax; jax.devices('bufferry')",
                          JAX_PJRT_CLIENT_CREATE_OPTIONS="ml_framework_name:JAX;ml_framework_version:1")
        self.assertEqual(done.returncode, 0, done.stderr)

    def run_distributed(self, count):
        """The lines that each process prints."""
        with socket.create_server(("127.0.0.1", 0)) as unused:
            address = f"127.0.0.1:{unused.getsockname()[1]}"

        def run(index):
            done = run_python(ONE_OF_MANY, ADDRESS=address, INDEX=str(index), COUNT=str(count),
                              no_grpc_proxy="127.0.0.1", JAX_PLATFORMS="bufferry", BUFFERRY_BACKEND="host",
                              BUFFERRY_HOST_DEVICES=str(index + 1))
            self.assertEqual(done.returncode, 0, done.stderr)
            return done.stdout.splitlines()

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(run, range(count)))

    def test_a_distributed_program_may_have_one_process(self):
        self.assertEqual(self.run_distributed(1), [["0 1 [0]", "[(0, 0, 7)]", "[0]"]])

    def test_two_processes_share_an_array(self):
        devices = "[(0, 0, 7), (1024, 1, 8), (1025, 1, 8)]"
        self.assertEqual(self.run_distributed(2),
                         [["0 2 [0]", devices, "[0]"], ["1 2 [1024, 1025]", devices, "[1, 2]"]])

    def test_a_bad_setting_is_named(self):
        done = run_python("import jax; jax.devices('bufferry')", BUFFERRY_BACKEND="tpu")
        self.assertEqual(done.returncode, 1)
        self.assertIn('BUFFERRY_BACKEND is "tpu"', done.stderr)

    def test_python_may_exit_with_work_in_flight(self):
        done = run_python("import jax, numpy\n"
                          "device = jax.devices('bufferry')[0]\n"
                          "arrays = [jax.device_put(numpy.ones((2000, 2000), 'f4').T, device) for _ in range(8)]\n"
                          "for array in arrays: array.copy_to_host_async()")
        self.assertEqual(done.returncode, 0, done.stderr)
