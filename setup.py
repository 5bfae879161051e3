"""Builds the native CPU kernels. They are optional: without a C++17 compiler, kvbaton runs on its reference backend."""

from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("kvbaton/engine/backends/cpu/native")

setup(
    ext_modules=[
        Extension(
            "kvbaton.engine.backends.cpu._native",
            sources=sorted(map(str, NATIVE.glob("*.cpp"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                "-pthread",
                "-fvisibility=hidden",
                # The same bits for any batch: the compiler may not fuse or reorder arithmetic as each loop suits it.
                "-fno-fast-math",
                "-ffp-contract=off",
                # Python's own flags make signed overflow wrap, which slows down index arithmetic.
                "-fno-wrapv",
            ],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
