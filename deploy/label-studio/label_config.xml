<View>
  <!-- Give all three lists the same labels. A label's text is what the model looks for. -->
  <Image name="image" value="$image" zoom="true" zoomControl="true" rotateControl="true"/>
  <Header value="Masks" size="5"/>
  <BrushLabels name="label" toName="image" smart="false">
    <Label value="circle" background="#e6194b"/>
    <Label value="ring" background="#4363d8"/>
  </BrushLabels>
  <Header value="Click an object (with Alt, what is not part of it)" size="5"/>
  <KeyPointLabels name="click" toName="image" smartOnly="true">
    <Label value="circle" background="#e6194b"/>
    <Label value="ring" background="#4363d8"/>
  </KeyPointLabels>
  <Header value="Or draw its box" size="5"/>
  <RectangleLabels name="box" toName="image" smartOnly="true">
    <Label value="circle" background="#e6194b"/>
    <Label value="ring" background="#4363d8"/>
  </RectangleLabels>
</View>
