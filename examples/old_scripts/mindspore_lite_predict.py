"""A script as one would write it for MindSpore Lite: one model, and then a pool of workers, on an input file.

luciola python examples/old_scripts/mindspore_lite_predict.py MODEL.onnx INPUT.npy
"""

import sys

import mindspore_lite as mslite
import numpy as np

if len(sys.argv) != 3:
    sys.exit(__doc__)
path, batch = sys.argv[1], np.load(sys.argv[2])

context = mslite.Context()
context.target = ["cpu"]
context.cpu.thread_num = 1
model = mslite.Model()
model.build_from_file(path, mslite.ModelType.MINDIR, context)
inputs = model.get_inputs()
model.resize(inputs, [list(batch.shape)])
inputs[0].set_data_from_numpy(batch)
print(model.predict(inputs)[0].get_data_to_numpy().argmax(-1).tolist())

context.parallel.workers_num = 2
runner = mslite.ModelParallelRunner()
runner.build_from_file(model_path=path, context=context)
inputs = runner.get_inputs()
inputs[0].shape = list(batch.shape)
inputs[0].set_data_from_numpy(batch)
print(runner.predict(inputs)[0].get_data_to_numpy().argmax(-1).tolist())
