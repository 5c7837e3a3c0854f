//! A small runtime that knows bufferry only as a dependency. It moves a tuple there and back, and then runs
//! "compiled" programs on device buffers, with the second queued before the first has finished.

use bufferry::{
    Device, Error, Literal, Platform, Priority, Result, Shape, ShapedBuffer, Stream,
    TransferManager,
};

/// What a compiler would hand over: the shape of the result, and code that fills it.
struct Executable {
    result: Shape,
    code: fn(&[&[u8]], &mut [&mut [u8]]),
}

struct Runtime {
    manager: TransferManager,
    stream: Stream,
}

impl Runtime {
    fn new(device: Device) -> Result<Self> {
        let stream = device.create_stream(Priority::Default)?;
        Ok(Self { manager: TransferManager::new(device), stream })
    }

    fn execute(&self, program: &Executable, arguments: &[&ShapedBuffer]) -> Result<ShapedBuffer> {
        let mut launch = self.manager.launch(&self.stream)?;
        for &argument in arguments {
            launch.read(argument)?;
        }
        launch.output(&program.result)?;
        Ok(launch.run(program.code)?.remove(0))
    }
}

fn main() -> Result<()> {
    let (left, right) = ([1u8, 2, 3], [10u8, 20, 30]);
    let pair = Literal::tuple([Literal::array(&left, [3])?, Literal::array(&right, [3])?])?;
    let manager = TransferManager::new(Device::open_default()?);
    assert_eq!(manager.from_device(&manager.to_device(&pair)?)?, pair);

    let runtime = Runtime::new(Device::open(Platform::Host, 0)?)?;
    let add = Executable {
        result: "u8[3]".parse()?,
        code: |inputs, outputs| (0..3).for_each(|i| outputs[0][i] = inputs[0][i] + inputs[1][i]),
    };
    let sum = runtime.execute(&add, &[&runtime.manager.to_device(&pair)?])?;
    let twice = runtime.execute(&add, &[&sum, &sum])?;
    assert_eq!(runtime.manager.from_device(&twice)?.to_vec::<u8>(&[])?, [22, 44, 66]);

    let unwritten = runtime.manager.allocate(&add.result)?;
    assert!(matches!(runtime.execute(&add, &[&sum, &unwritten]), Err(Error::Undefined { .. })));
    println!("verified on {}", manager.device());
    Ok(())
}
