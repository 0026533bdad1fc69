<View>
  <!-- Give all three lists the same labels. A label's text is what the model looks for. -->
  <View style="display: flex; flex-wrap: wrap; column-gap: 2em">
    <View>
      <Header value="Paint" size="5"/>
      <BrushLabels name="label" toName="image" smart="false">
        <Label value="circle" background="#e6194b"/>
        <Label value="ring" background="#4363d8"/>
      </BrushLabels>
    </View>
    <View>
      <Header value="Auto-Detect by click" size="5"/>
      <KeyPointLabels name="click" toName="image" smartOnly="true">
        <Label value="circle" background="#e6194b"/>
        <Label value="ring" background="#4363d8"/>
      </KeyPointLabels>
    </View>
    <View>
      <Header value="Auto-Detect by box" size="5"/>
      <RectangleLabels name="box" toName="image" smartOnly="true">
        <Label value="circle" background="#e6194b"/>
        <Label value="ring" background="#4363d8"/>
      </RectangleLabels>
    </View>
  </View>
  <Image name="image" value="$image" zoom="true" zoomControl="true" rotateControl="true"/>
</View>
