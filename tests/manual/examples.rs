//! Copies of the manual's `no_run` examples, which need something that a doctest cannot be given.

#[test]
#[ignore = "it needs NIXL, so `cargo xtask remote` runs it"]
#[rustfmt::skip]
fn offer_and_pull() -> bufferry::Result<()> {
    use bufferry::{Device, Literal, TransferManager};
    use bufferry_remote::{Endpoint, Terms, Ticket};
    use std::time::{Duration, Instant};

    let manager = TransferManager::new(Device::open_default()?);
    let endpoint = Endpoint::open(&manager)?;

    // The sender offers weights that do not exist yet.
    let (weights, mut producer) = manager.promise(&"(f32[2], f32[])".parse()?)?;
    let offer = endpoint.offer(&weights, Terms::default())?;
    let message = offer.ticket().as_bytes().to_vec();

    // The receiver, normally another process, gets its buffer at once.
    let ticket = Ticket::from_bytes(&message)?;
    let (copy, pull) = endpoint.pull(&ticket, Instant::now() + Duration::from_secs(60))?;

    producer.fill([0], Literal::array(&[1.0f32, 2.0], [2])?)?;
    assert_eq!(manager.from_device(copy.view([0])?)?.to_vec::<f32>(&[])?, [1.0, 2.0]);

    producer.fail([1], "the loss is not finite")?;
    assert!(pull.wait().unwrap_err().to_string().contains("the loss is not finite"));
    offer.wait()?; // if the sender exits before this, its receivers fail
    Ok(())
}

#[test]
fn adopt_from_cudarc() {
    stand_in::StandIn::new().rerun(|| with_cudarc().unwrap());
}

#[rustfmt::skip]
fn with_cudarc() -> Result<(), Box<dyn std::error::Error>> {
    use bufferry::cuda::CudaBackend;
    use bufferry::{Device, DeviceOptions, TransferManager};
    use cudarc::driver::CudaContext;
    use std::sync::Arc;

    let context = CudaContext::new(0)?;
    let cudarc_stream = context.new_stream()?;
    let slice = cudarc_stream.alloc_zeros::<u32>(3)?;

    let device = Device::new(Arc::new(CudaBackend::from_cudarc(context)?), DeviceOptions::default());
    let stream = device.adopt_cudarc_stream(cudarc_stream)?;
    let (block, ready) = device.adopt_cudarc_slice(slice)?;

    let manager = TransferManager::new(device);
    let buffer = manager.import(&"u32[3]".parse()?, [block], Some(&ready))?;
    buffer.definition_event().hold_back(&stream)?; // later work on cudarc's stream waits for the buffer
    assert_eq!(manager.from_device(&buffer)?.to_vec::<u32>(&[])?, [0, 0, 0]);
    Ok(())
}
